/* The simulator as a device, and its instruction as a kernel. A handle is a block's number. */
#include <spawn.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "opcase.h"
#include "protocol.h"

extern char **environ;
enum { FINE, ABSENT, LOST, FULL, FAULTED };
static const char *const meanings[] = {"fine", "cannot start the program that SIMULATOR names",
                                       "the simulator has gone", "the board's memory is full",
                                       "an access outside every block"};
static const double CYCLES_PER_SECOND = 1e9;
static int line;
static pid_t simulator;
static int64_t started;

static int put(const void *data, size_t bytes) {
  return !bytes || send(line, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

static int get(void *data, size_t bytes) {
  return !bytes || recv(line, data, bytes, MSG_WAITALL) == (ssize_t)bytes;
}

static int ask(Request request, const void *sent, void *received, int64_t *reply) {
  const int is_there = put(&request, sizeof request) && put(sent, sent ? request.bytes : 0) &&
                       get(received, received ? request.bytes : 0) && get(reply, sizeof *reply);
  return is_there ? FINE : LOST;
}

static int open_board(int32_t index, void **stream) {
  char *arguments[] = {getenv("SIMULATOR"), NULL};
  int ends[2];
  if (!arguments[0] || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return ABSENT;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  const int error = posix_spawn(&simulator, arguments[0], &actions, NULL, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  line = ends[0];
  return error ? ABSENT : FINE;
}

static int close_board(void) {
  close(line);
  waitpid(simulator, NULL, 0);
  return FINE;
}

static int allocate(void **memory, size_t bytes) {
  int64_t block;
  if (ask((Request){ALLOCATE, 0, bytes}, NULL, NULL, &block)) return LOST;
  *memory = (void *)block;
  return block < 0 ? FULL : FINE;
}

static int release(void *memory) {
  return ask((Request){RELEASE, (int64_t)memory}, NULL, NULL, &(int64_t){0});
}

static int copy_in(void *memory, const void *host, size_t bytes) {
  return ask((Request){WRITE, (int64_t)memory, bytes}, host, NULL, &(int64_t){0});
}

static int copy_out(void *host, void *memory, size_t bytes) {
  return ask((Request){READ, (int64_t)memory, bytes}, NULL, host, &(int64_t){0});
}

static int synchronize(void) {
  int64_t has_faulted;
  if (ask((Request){WAIT}, NULL, NULL, &has_faulted)) return LOST;
  return has_faulted ? FAULTED : FINE;
}

static int start_timer(void) { return ask((Request){CYCLES}, NULL, NULL, &started); }

static int stop_timer(double *seconds) {
  int64_t now;
  if (ask((Request){CYCLES}, NULL, NULL, &now)) return LOST;
  *seconds = (now - started) / CYCLES_PER_SECOND;
  return FINE;
}

static const char *describe(int status) { return meanings[status]; }

OPCASE_DEVICE("simulator", allocate, release, copy_in, copy_out, synchronize, open_board,
              close_board, describe, OPCASE_HANDLES, .start_timer = start_timer,
              .stop_timer = stop_timer)

static Operand operand(const OpcaseTensor *tensor) {
  /* `data` cannot tell, since 0 is a block's number too. */
  if (!tensor || !opcase_size(tensor)) return (Operand){.block = -1};
  Operand made = {(int64_t)tensor->data, tensor->byte_offset, tensor->dtype.bits};
  memcpy(made.strides, tensor->strides, tensor->ndim * sizeof *made.strides);
  return made;
}

static OpcaseStatus forward(OpcaseCall *call) {
  const OpcaseTensor *px = call->inputs[0], *py = call->inputs[1];
  const int64_t T = py->shape[2];
  const Launch launch = {operand(px), operand(py), operand(call->inputs[2]),
                         operand(call->outputs[0]), operand(call->outputs[1]),
                         px->shape[0], px->shape[1], T, T + 1 - px->shape[2]};
  if (put(&(Request){LAUNCH}, sizeof(Request)) && put(&launch, sizeof launch)) return OPCASE_OK;
  return opcase_fail(call, OPCASE_ERROR, "%s", meanings[LOST]);
}

/* Calls from several threads would mix their requests on the one line. */
OPCASE_LIBRARY({"mutual_information_forward", "simulated", forward,
                .flags = OPCASE_ON_DEVICE | OPCASE_STRIDES | OPCASE_NO_CONCURRENCY})
