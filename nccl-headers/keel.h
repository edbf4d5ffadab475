/* What Keel offers the application, beside the tables that NCCL uses.
 *
 * Open the same file that NCCL loads, with dlopen("libnccl-net-keel.so", RTLD_NOW), or link against it. Every
 * function may be called from any thread, also before NCCL has initialised the plugin.
 *
 * The JSON documents carry a "version", now 1. Later releases only add fields. docs/architecture.md lists them.
 */
#ifndef KEEL_H
#define KEEL_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Describes this process's sessions, peers and limits as JSON.
 *
 * Like snprintf, it writes at most `size` bytes, the last of them a NUL, and returns the length of the whole text.
 * `buffer` may be NULL if `size` is 0. */
size_t keel_snapshot(char *buffer, size_t size);

/* Has `callback` called once for each session, when it is closed, fails, expires or is cancelled. NULL turns it off.
 *
 * It runs on any thread, with none of Keel's locks held, and should return soon. `json` is valid until it does.
 * A call that had begun may still be running when a later keel_on_session_end returns. */
void keel_on_session_end(void (*callback)(const char *json, void *user), void *user);

/* Fails every session of this process, at both ends, and returns how many there were. When it returns, no NIC
 * writes to or sends from their buffers. NCCL sees errors, and closes its comms as usual. */
size_t keel_cancel_all(void);

/* Call it at the start of each training step. It numbers the steps from 0, and hands the last step's records to
 * the journal if NCCL_KEEL_JOURNAL_DIR is set. With NCCL_KEEL_DRILL=1, step number MINIBATCH_HOOK also runs a
 * recovery drill, which takes at most 11 seconds. docs/steps.md has more. */
void minibatch_begin_hook(void);

#ifdef __cplusplus
}
#endif

#endif
