/* The released declarations. One that today's keel.h lacks or contradicts does not compile. */
#include <keel.h>

#define HAS_TYPE(value, type) _Static_assert(_Generic(value, type: 1, default: 0), #value)
#define FIELD(name, type, offset)          \
  HAS_TYPE((keel_field_t){0}.name, type); \
  _Static_assert(offsetof(keel_field_t, name) == offset, #name)

HAS_TYPE(keel_snapshot, size_t (*)(char *, size_t));
HAS_TYPE(keel_on_session_end, void (*)(void (*)(const char *, void *), void *));
HAS_TYPE(keel_cancel_all, size_t (*)(void));
HAS_TYPE(minibatch_begin_hook, void (*)(void));
HAS_TYPE(keel_record_event, int (*)(const char *, const char *, const keel_field_t *, size_t));
HAS_TYPE(keel_record_event_on_stream, int (*)(int, void *, const char *, const char *, const keel_field_t *, size_t));
HAS_TYPE(keel_drain_events, size_t (*)(char *, size_t));
HAS_TYPE(keel_last_error, const char *(*)(void));

FIELD(name, const char *, 0);
FIELD(text, const char *, 8);
FIELD(integer, int64_t, 16);
_Static_assert(sizeof(keel_field_t) == 24, "callers pass arrays of it");

_Static_assert(KEEL_OK == 0 && KEEL_INVALID == 1 && KEEL_NO_DRIVER == 2, "results");
_Static_assert(KEEL_DRIVER_FAILED == 3 && KEEL_FULL == 4, "results");
_Static_assert(KEEL_CUDA == 1 && KEEL_HIP == 2, "platforms");
