/* Stands in for another vendor's plugin, a broken one, and NCCL itself. Variables say how it behaves. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef void (*logger_t)(int level, unsigned long flags, const char *file, int line, const char *format, ...);

static int init(logger_t logger);

static int devices(int *count) {
  *count = getenv("STUB_NO_DEVICE") ? 0 : 1;
  return 0;
}

struct {
  const char *name;
  int (*init)(logger_t);
  int (*devices)(int *);
  void *rest[14];
} ncclNetPlugin_v6 = {"other", init, devices, {0}};

static void misbehave(const char *variable) {
  const char *how = getenv(variable);
  if (!how) return;
  fputs("the stub's last words\n", stderr);
  if (strcmp(how, "crash") == 0) abort();
  for (;;) pause();
}

const char *keel_version(void) { return getenv("STUB_VERSION"); }

/* Fails as Keel does, with an error in two lines that is then repeated. With no STUB_VERSION only words mark them. */
static int fail(logger_t logger) {
  int is_marked = keel_version() != NULL;
  logger(3, 1, "", 0, "NET/Keel: version 0.0.7, using nothing");
  logger(2, ~0UL, "", 0, "NET/Keel: the start");
  logger(2, is_marked ? ~(1UL << 63) : ~0UL, "", 0, "NET/Keel: %s and the rest", is_marked ? "" : "(continued)");
  logger(2, is_marked ? ~(1UL << 62) : ~0UL, "", 0, "NET/Keel: the start%s", is_marked ? "" : " (in full above)");
  return 2;
}

static int init(logger_t logger) {
  misbehave("STUB_ON_INIT");
  return getenv("STUB_FAILS") ? fail(logger) : 0;
}

__attribute__((constructor)) static void load(void) {
  if (getenv("STUB_NAME")) ncclNetPlugin_v6.name = getenv("STUB_NAME");
  misbehave("STUB_ON_LOAD");
}

int ncclGetVersion(int *release) {
  *release = 22907;
  return 0;
}
