/* The whole runtime as one translation unit, which compiles fastest and keeps its helpers private.
 *
 * It may call only what glibc 2.28 has under the same name. Newer headers redirect stat, strtol
 * and scanf to newer symbols, so it does without those.
 */
#define _GNU_SOURCE
#include "internal.h"

#include "errors.c"
#include "host.c"
#include "workers.c"
#include "pool.c"
#include "sizing.c"
#include "engine.c"
#include "folder.c"
#include "api.c"
#include "tvm_entry.c"
#include "borrowed.c"
#include "onnx_runtime.c"
