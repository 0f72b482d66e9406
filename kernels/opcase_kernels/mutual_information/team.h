/* Runs one function on several threads. The helpers stay between calls, because starting one takes
 * tens of microseconds, and a whole call often takes a few hundred. */
#ifndef MI_TEAM_H
#define MI_TEAM_H

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

/* A thread yields this many times before it sleeps, since waking it is slow too. */
enum { YIELDS_BEFORE_SLEEP = 200 };

static struct Team {
  pthread_mutex_t lock;
  pthread_cond_t changed;
  int helpers, in_use;
  void (*work)(void *);
  void *argument;
  /* Places that no helper has taken yet, and helpers at work. Written under the lock. */
  _Atomic int vacant, working;
} team = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

/* Waits until the count is zero, or until it is not. Returns holding the lock. */
static void lock_when(_Atomic int *count, int zero) {
  for (int i = 0; i < YIELDS_BEFORE_SLEEP && (*count == 0) != zero; i++) sched_yield();
  pthread_mutex_lock(&team.lock);
  while ((*count == 0) != zero) pthread_cond_wait(&team.changed, &team.lock);
}

static void unlock_and_tell(void) {
  pthread_mutex_unlock(&team.lock);
  pthread_cond_broadcast(&team.changed);
}

static void *help(void *unused) {
  for (;;) {
    lock_when(&team.vacant, 0);
    team.vacant--;
    team.working++;
    pthread_mutex_unlock(&team.lock);
    team.work(team.argument);
    pthread_mutex_lock(&team.lock);
    team.working--;
    unlock_and_tell();
  }
  return unused;
}

/* A forked child has none of the helpers. */
static void disband(void) {
  team = (struct Team){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void disband_on_fork(void) {
  pthread_atfork(NULL, NULL, disband);
}

/* Returns 0 if another call has the team. */
static int offer(int places, void (*work)(void *), void *argument) {
  pthread_mutex_lock(&team.lock);
  int is_free = !team.in_use;
  if (is_free) {
    pthread_t helper;
    for (; team.helpers < places && pthread_create(&helper, NULL, help, NULL) == 0; team.helpers++)
      pthread_detach(helper);
    team.in_use = 1;
    team.work = work;
    team.argument = argument;
    team.vacant = places;
  }
  unlock_and_tell();
  return is_free;
}

/* Calls `work(argument)` here and on up to `threads - 1` helpers, and waits for those that began.
 * The calls must share the work out among themselves, however many there turn out to be. */
static void run_team(int threads, void (*work)(void *), void *argument) {
  int offered = threads > 1 && offer(threads - 1, work, argument);
  work(argument);
  if (!offered) return;
  pthread_mutex_lock(&team.lock);
  team.vacant = 0;
  pthread_mutex_unlock(&team.lock);
  lock_when(&team.working, 1);
  team.in_use = 0;
  pthread_mutex_unlock(&team.lock);
}

#endif
