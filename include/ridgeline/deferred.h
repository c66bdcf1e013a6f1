/* A checked call whose arrays do not exist yet, for a framework that evaluates lazily.
 *
 * The Python extension hands one out in a capsule. It knows the operation, its attributes, and each array's
 * shape and dtype, so its holder needs to know none of them. Its functions may be called from any thread, and
 * do not need the GIL. */
#ifndef RIDGELINE_DEFERRED_H_
#define RIDGELINE_DEFERRED_H_

#include <stddef.h>
#include <stdint.h>

/* A change to these structs changes the number. */
#define RL_DEFERRED_CAPSULE "ridgeline.deferred_call.1"

/* NOLINTBEGIN(readability-identifier-naming): these are names of C. */

/* The inputs come first, and then the results. A quantised array counts as its parts. */
typedef struct rl_deferred_array {
  void* data;
  const int64_t* strides; /* In elements. */
} rl_deferred_array;

/* Functions that return text give null on success, or else a message that lasts until the thread's next call.
 */
typedef struct rl_deferred_call {
  const char* (*workspace_size)(const struct rl_deferred_call* call, const rl_deferred_array* arrays,
                                size_t* size);
  const char* (*launch)(const struct rl_deferred_call* call, const rl_deferred_array* arrays, void* stream,
                        void* workspace);
  /* Returns a copy that outlives the capsule. Its holder releases it. */
  struct rl_deferred_call* (*copy)(const struct rl_deferred_call* call);
  void (*release)(struct rl_deferred_call* call);
} rl_deferred_call;

/* NOLINTEND(readability-identifier-naming) */

#endif /* RIDGELINE_DEFERRED_H_ */
