/* Stable Rust cannot define a variadic function, so NCCL's logger is formatted here. */
#include <stdarg.h>
#include <stdio.h>

void keel_driver_record(int level, unsigned long flags, const char *text);

void keel_driver_log(int level, unsigned long flags, const char *file, int line, const char *format, ...) {
  char text[8192];
  va_list arguments;
  (void)file;
  (void)line;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  keel_driver_record(level, flags, text);
}
