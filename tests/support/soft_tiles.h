/* AMX's instructions in plain C, so that amx.h is tested on any processor. Shapes that AMX would refuse abort. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local struct {
    int rows, bytes;
    union { float sums[16]; uint16_t inputs[32]; int32_t integers[16]; int8_t levels[64]; } data[16];
} soft[8];

static float soft_widened(uint16_t bits) { return (union { uint32_t bits; float value; }){(uint32_t)bits << 16}.value; }

static void soft_product(int sum, int a, int b) {
    if (!soft[a].rows || soft[sum].rows != soft[a].rows || soft[a].bytes != 4 * soft[b].rows) abort();
    for (int r = 0; r < soft[a].rows; r++)
        for (int k = 0; k < soft[a].bytes / 2; k++)
            for (int c = 0; c < soft[b].bytes / 4; c++)
                soft[sum].data[r].sums[c] +=
                    soft_widened(soft[a].data[r].inputs[k]) * soft_widened(soft[b].data[k / 2].inputs[2 * c + k % 2]);
}

static void soft_integer_product(int sum, int a, int b) {
    if (!soft[a].rows || soft[sum].rows != soft[a].rows || soft[a].bytes != 4 * soft[b].rows) abort();
    for (int r = 0; r < soft[a].rows; r++)
        for (int k = 0; k < soft[a].bytes; k++)
            for (int c = 0; c < soft[b].bytes / 4; c++)
                soft[sum].data[r].integers[c] += soft[a].data[r].levels[k] * soft[b].data[k / 4].levels[4 * c + k % 4];
}

static int are_tiles_granted(void) { return 1; }

#define TILE_OP
#define SHAPE_TILES(shapes) for (int t = 0; t < 8; t++) soft[t].rows = shapes.rows[t], soft[t].bytes = shapes.row_bytes[t]
#define RELEASE_TILES() memset(soft, 0, sizeof soft)
#define ZERO_TILE(t) memset(soft[t].data, 0, sizeof soft[t].data)
#define EACH_ROW(t) for (long r = 0; r < soft[t].rows; r++)
#define LOAD_TILE(t, at, stride) EACH_ROW(t) memcpy(soft[t].data + r, (const char *)(at) + r * (stride), soft[t].bytes)
#define STREAM_TILE LOAD_TILE
#define STORE_TILE(t, at, stride) EACH_ROW(t) memcpy((char *)(at) + r * (stride), soft[t].data + r, soft[t].bytes)
#define ADD_PRODUCT soft_product
#define ADD_INTEGER_PRODUCT soft_integer_product
