/* Stands in for a GPU driver. It has one stream, which moves only when the test says so. */

#include <pthread.h>
#include <stddef.h>

enum { MAX_CALLS = 8192, INVALID_HANDLE = 400 };

static struct {
  void (*function)(void *);
  void *argument;
} calls[MAX_CALLS];
static size_t launched, reached;

/* LAUNCH is the name that a vendor gives this function. */
int LAUNCH(void *stream, void (*function)(void *), void *argument) {
  if (stream != NULL || launched == MAX_CALLS) return INVALID_HANDLE;
  calls[launched].function = function;
  calls[launched++].argument = argument;
  return 0;
}

static void *run(void *number) {
  size_t at = *(size_t *)number;
  calls[at].function(calls[at].argument);
  return NULL;
}

/* As a captured graph does. Like a real driver, it calls back on a thread of its own. */
void fake_replay(size_t number) {
  pthread_t thread;
  pthread_create(&thread, NULL, run, &number);
  pthread_join(thread, NULL);
}

void fake_advance(void) {
  while (reached < launched) fake_replay(reached++);
}
