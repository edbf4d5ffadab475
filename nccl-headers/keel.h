/* What Keel offers the application, beside the tables that NCCL uses.
 *
 * Open the same file that NCCL loads, with dlopen("libnccl-net-keel.so", RTLD_NOW), or link against it. Every
 * function may be called from any thread, also before NCCL has initialised the plugin.
 *
 * A connection is one of NCCL's send comms with the receive comm at its other end. Names and JSON call it a session.
 *
 * The JSON documents carry a "version", now 1. Later releases only add fields. docs/observability.md lists them.
 */
#ifndef KEEL_H
#define KEEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The release of this file, such as "0.1.0". The earliest builds lack the function, so look it up with dlsym. */
const char *keel_version(void);

/* Describes this process's connections, peers and limits as JSON.
 *
 * Like snprintf, it writes at most `size` bytes, the last of them a NUL, and returns the length of the whole text.
 * `buffer` may be NULL if `size` is 0. */
size_t keel_snapshot(char *buffer, size_t size);

/* Has `callback` called once for each connection, when it is closed, fails, expires or is cancelled. NULL turns it off.
 *
 * It runs on any thread, with none of Keel's locks held, and should return soon. `json` is valid until it does.
 * A call that had begun may still be running when a later keel_on_session_end returns. */
void keel_on_session_end(void (*callback)(const char *json, void *user), void *user);

/* Fails every connection of this process, at both ends, and returns how many there were. When it returns, no NIC
 * writes to or sends from their buffers. NCCL sees errors, and closes its comms as usual. */
size_t keel_cancel_all(void);

/* Call it at the start of each training step. It numbers the steps from 0, and hands the last step's records to
 * the journal if NCCL_KEEL_JOURNAL_DIR is set. With NCCL_KEEL_DRILL=1, step number MINIBATCH_HOOK also runs a
 * recovery drill, which takes at most 11 seconds. docs/steps.md has more. */
void minibatch_begin_hook(void);

/* Events of the application's own, in the timeline of Keel's. docs/tracing.md has more. */

/* A string, or an integer if `text` is NULL. */
typedef struct {
  const char *name;
  const char *text;
  int64_t integer;
} keel_field_t;

/* What the two functions that record return. After any but the first, keel_last_error says more. */
enum { KEEL_OK, KEEL_INVALID, KEEL_NO_DRIVER, KEEL_DRIVER_FAILED, KEEL_FULL };
enum { KEEL_CUDA = 1, KEEL_HIP };

/* Records an event now. `session` names the track that it is shown on, and may be NULL. Everything is copied.
 * It takes at most 64 fields, and 4096 bytes of strings in all. */
int keel_record_event(const char *type, const char *session, const keel_field_t *fields, size_t count);

/* The same, but the event gets the time at which `stream` reaches this point, and shows only from then on.
 * `platform` is KEEL_CUDA or KEEL_HIP, and `stream` a cudaStream_t or a hipStream_t. At most 4096 events wait. */
int keel_record_event_on_stream(int platform, void *stream, const char *type, const char *session,
                                const keel_field_t *fields, size_t count);

/* Takes the oldest events that no drain has taken, Keel's own too, as many as fit. It writes them as lines of JSON
 * under a header, with a NUL at the end, and returns the length of that text, or 0 if there are none.
 *
 * If the result is `size` or more, nothing was taken, and the oldest event needs a buffer of more than that.
 * `buffer` may be NULL if `size` is 0. Traces and the dump after a fatal error still get drained events. */
size_t keel_drain_events(char *buffer, size_t size);

/* Why this thread's last failed keel_record_event or keel_record_event_on_stream failed. Valid until the next does. */
const char *keel_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
