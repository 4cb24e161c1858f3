/* The kind of product that this processor gets. */
#pragma once
#include "vectors.h"

#if AMX
#include "amx.h"
#else
#include "tile.h"
INLINE int are_tiles_granted(void) { return 1; }
INLINE void release_tiles(void) {}
#endif
