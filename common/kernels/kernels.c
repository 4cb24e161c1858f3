/* CPU kernels: linear layers, attention, a tower's encoder and a whole transformer step.
 * docs/internals/kernels.md has the layouts.
 *
 * native.py compiles this file for the host, once per dtype (-DBFLOAT16=0|1), and calls the functions named run_*.
 * Sums are float32 and always run in the same order, so a token's result does not depend on the batch, the chunking
 * or the number of threads.
 */
#include "transformer.h"
#include "tower.h"

/* False if they need AMX, and the system does not let this process use it. */
int may_run(void) { return are_tiles_granted(); }
