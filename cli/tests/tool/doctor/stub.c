/* Stands in for another vendor's plugin, a broken one, and NCCL itself. Variables say how it behaves. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int init(void *logger);

static int devices(int *count) {
  *count = getenv("STUB_NO_DEVICE") ? 0 : 1;
  return 0;
}

struct {
  const char *name;
  int (*init)(void *);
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

static int init(void *logger) {
  (void)logger;
  misbehave("STUB_ON_INIT");
  return 0;
}

__attribute__((constructor)) static void load(void) {
  if (getenv("STUB_NAME")) ncclNetPlugin_v6.name = getenv("STUB_NAME");
  misbehave("STUB_ON_LOAD");
}

int ncclGetVersion(int *release) {
  *release = 22907;
  return 0;
}
