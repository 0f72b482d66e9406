/* Prints the native stack when a kernel crashes, then passes the signal on. */
#define _GNU_SOURCE
#include <execinfo.h>
#include <signal.h>
#include <unistd.h>

static const int signals[] = {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE};
static struct sigaction earlier[sizeof signals / sizeof *signals];

static void report(int number) {
  static const char heading[] = "\nNative stack:\n";
  void *frames[32];
  for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
    sigaction(signals[i], &earlier[i], NULL);
  if (write(STDERR_FILENO, heading, sizeof heading - 1) > 0)
    backtrace_symbols_fd(frames, backtrace(frames, 32), STDERR_FILENO);
  raise(number);
}

void install(void) {
  void *frame;
  backtrace(&frame, 1); /* its first call allocates, which a handler must not */
  struct sigaction action = {.sa_handler = report, .sa_flags = SA_ONSTACK | SA_NODEFER};
  for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
    sigaction(signals[i], &action, &earlier[i]);
}
