/* Uses the events of keel.h, and prints what it drains.
 *
 *   program cuda|hip FILE    FILE is the driver, which Keel must find by itself
 *   program cuda|hip         there is no driver
 *   program misuse
 */

#include <assert.h>
#include <dlfcn.h>
#include <keel.h>
#include <stdio.h>
#include <string.h>

static char text[1 << 16];

static void print_events(void) {
  while (keel_drain_events(text, sizeof text) > 0) fputs(text, stdout);
}

static int on_stream(int platform, const char *type) {
  keel_field_t fields[] = {{"layer", "attention", 0}, {"bytes", NULL, -5}};
  return keel_record_event_on_stream(platform, NULL, type, "request 7", fields, 2);
}

static void with_driver(int platform, const char *file) {
  assert(on_stream(platform, "second") == KEEL_OK);
  void *driver = dlopen(file, RTLD_NOW | RTLD_NOLOAD);
  assert(driver != NULL);
  void (*advance)(void) = dlsym(driver, "fake_advance");
  void (*replay)(size_t) = dlsym(driver, "fake_replay");
  assert(keel_drain_events(text, sizeof text) == 0);
  assert(keel_record_event("first", NULL, NULL, 0) == KEEL_OK);
  advance();
  print_events();

  assert(on_stream(platform, "third") == KEEL_OK);
  replay(0);
  assert(keel_drain_events(text, sizeof text) == 0);

  assert(keel_record_event_on_stream(platform, text, "never", NULL, NULL, 0) == KEEL_DRIVER_FAILED);
  assert(strstr(keel_last_error(), "error 400"));
  for (int waiting = 1; waiting < 4096; waiting++) assert(on_stream(platform, "more") == KEEL_OK);
  assert(on_stream(platform, "never") == KEEL_FULL);
  advance();
  assert(on_stream(platform, "last") == KEEL_OK);
  advance();
  print_events();
}

static void refused(int result, const char *cause) {
  assert(result == KEEL_INVALID && strstr(keel_last_error(), cause));
}

static void misuse(void) {
  keel_field_t fields[65] = {{NULL, NULL, 0}};
  assert(*keel_last_error() == 0);
  refused(keel_record_event(NULL, NULL, NULL, 0), "type");
  refused(keel_record_event("", NULL, NULL, 0), "type");
  refused(keel_record_event("a", NULL, NULL, 1), "`fields` is NULL");
  refused(keel_record_event("a", NULL, fields, 1), "name");
  refused(keel_record_event("a", NULL, fields, 65), "at most 64");
  refused(keel_record_event("a", memset(text, 'x', 4096), NULL, 0), "4096 bytes");
  refused(keel_record_event_on_stream(0, NULL, "a", NULL, NULL, 0), "platform");
  assert(keel_drain_events(NULL, 0) == 0);

  assert(keel_record_event("\"\n\xff", NULL, NULL, 0) == KEEL_OK);
  size_t needed = keel_drain_events(NULL, 0);
  assert(needed > 0 && keel_drain_events(text, needed) == needed && text[0] == 0);
  assert(keel_drain_events(text, needed + 1) == needed && strlen(text) == needed);
  fputs(text, stdout);
  assert(keel_drain_events(text, sizeof text) == 0 && text[0] == 0);
}

int main(int count, char **arguments) {
  int platform = strcmp(arguments[1], "hip") ? KEEL_CUDA : KEEL_HIP;
  if (!strcmp(arguments[1], "misuse")) {
    misuse();
  } else if (count == 3) {
    with_driver(platform, arguments[2]);
  } else {
    assert(on_stream(platform, "never") == KEEL_NO_DRIVER && keel_drain_events(NULL, 0) == 0);
    puts(keel_last_error());
  }
  return 0;
}
