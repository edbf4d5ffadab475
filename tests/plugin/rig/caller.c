/* A library that holds a logger, as NCCL does. With RELEASE defined it also tells its version. With HIP it is RCCL. */
#include <stdarg.h>
#include <stdio.h>

typedef void (*logger)(int level, unsigned long flags, const char *file, int line, const char *format, ...);

static logger target;

static void forward(int level, unsigned long flags, const char *file, int line, const char *format, ...) {
  char text[4096];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  target(level, flags, file, line, "%s", text);
}

logger forward_to(logger given) {
  target = given;
  return forward;
}

#ifdef RELEASE
int ncclGetVersion(int *version) {
  *version = RELEASE;
  return 0;
}
#endif

#ifdef HIP
int hipGetDevice(int *device) { return *device = 0; }
#endif
