// Tiles that have to do with each other: atomic instructions, loops that may not end, and crews.
// A crew's tiles wait for each other, so each needs a thread of its own, however few cores there are.

#include <stdlib.h>
#include <string.h>

int pthread_timedjoin_np(pthread_t, void **, const struct timespec *);

static int tw_in_atomic;
TW_OUTLINE void tw_begin_atomic(void) {
  while (__atomic_exchange_n(&tw_in_atomic, 1, __ATOMIC_ACQUIRE)) sched_yield();
}
TW_INLINE void tw_end_atomic(void) { __atomic_store_n(&tw_in_atomic, 0, __ATOMIC_RELEASE); }

// Returns whether the loop may go on. The clock is read in few turns, and never in a short loop.
TW_INLINE int tw_pause(tw_fault *fault, int64_t turn, double *since, double seconds, int in_crew) {
  enum { TURNS = 64 };
  if (in_crew) __atomic_thread_fence(__ATOMIC_SEQ_CST);
  if (!turn || turn % TURNS) return 1;
  if (in_crew) sched_yield();
  const double now = tw_seconds(CLOCK_MONOTONIC);
  if (turn == TURNS) *since = now;
  return now - *since < seconds && !__atomic_load_n(&fault->check, __ATOMIC_RELAXED);
}

typedef struct tw_crew tw_crew;
typedef void tw_member(const void *arguments, tw_crew *crew, int64_t worker, int64_t tile);
struct tw_crew {
  tw_member *member;
  const void *arguments;
  tw_fault *fault;
  int64_t tiles, channels;
  // The lock guards all below. `blocked` counts the threads that have waited in this `epoch`.
  pthread_mutex_t lock;
  pthread_cond_t changed;
  int64_t next_tile, next_worker, running, blocked, epoch, is_stuck;
  // For each tile and channel.
  int32_t *arrivals, *counters;
  // What each tile has printed.
  char **texts;
};

static void tw_wake(tw_crew *crew) {
  crew->blocked = 0;
  crew->epoch++;
  pthread_cond_broadcast(&crew->changed);
}

TW_OUTLINE void tw_arrive(tw_crew *crew, int64_t me, int64_t channel, int64_t first_sender, int64_t senders_end,
                          int64_t first_receiver, int64_t receivers_end, int64_t counter) {
  pthread_mutex_lock(&crew->lock);
  crew->arrivals[me * crew->channels + channel]++;
  int64_t tile = first_sender;
  while (tile < senders_end && crew->arrivals[tile * crew->channels + channel]) tile++;
  if (tile == senders_end) {
    for (tile = first_sender; tile < senders_end; tile++) crew->arrivals[tile * crew->channels + channel]--;
    for (tile = first_receiver; tile < receivers_end; tile++) crew->counters[tile * crew->channels + counter]++;
    tw_wake(crew);
  }
  pthread_mutex_unlock(&crew->lock);
}

// Returns whether the counter rose. If it did not, it never would have.
TW_OUTLINE int tw_await(tw_crew *crew, int64_t me, int64_t counter) {
  int32_t *count = &crew->counters[me * crew->channels + counter];
  pthread_mutex_lock(&crew->lock);
  while (!*count && !crew->is_stuck) {
    if (++crew->blocked == crew->running) {
      crew->is_stuck = 1;
      tw_wake(crew);
    }
    // A thread that wakes for no reason must not be counted twice.
    const int64_t epoch = crew->epoch;
    while (epoch == crew->epoch && !crew->is_stuck) pthread_cond_wait(&crew->changed, &crew->lock);
  }
  const int has_risen = *count > 0;
  *count -= has_risen;
  pthread_mutex_unlock(&crew->lock);
  return has_risen;
}

TW_OUTLINE void tw_print_later(tw_crew *crew, int64_t tile, const char *text) {
  const size_t length = crew->texts[tile] ? strlen(crew->texts[tile]) : 0;
  char *longer = realloc(crew->texts[tile], length + strlen(text) + 1);
  if (longer) strcpy((crew->texts[tile] = longer) + length, text);
}

static void *tw_serve(void *given) {
  tw_crew *crew = given;
  pthread_mutex_lock(&crew->lock);
  const int64_t worker = crew->next_worker++;
  while (crew->next_tile < crew->tiles && !__atomic_load_n(&crew->fault->check, __ATOMIC_RELAXED)) {
    const int64_t tile = crew->next_tile++;
    pthread_mutex_unlock(&crew->lock);
    crew->member(crew->arguments, crew, worker, tile);
    pthread_mutex_lock(&crew->lock);
  }
  if (--crew->running == crew->blocked) tw_wake(crew);
  pthread_mutex_unlock(&crew->lock);
  return 0;
}

TW_GLUE void tw_join_member(tw_watch *watch, pthread_t thread) {
  for (;; tw_must_stop(watch)) {
    const struct timespec until = tw_timespec(tw_seconds(CLOCK_REALTIME) + TW_SIGNAL_SECONDS);
    if (!pthread_timedjoin_np(thread, 0, &until)) return;
  }
}

// Returns nonzero, with no tile run, if there is no room for the threads.
TW_OUTLINE int tw_run_crew(tw_watch *watch, int64_t tiles, int64_t workers, int64_t channels, tw_member *member,
                           const void *arguments) {
  enum { STACK_BYTES = 1 << 20 };
  const tw_state *state = watch->state;
  tw_crew crew = {member, arguments, watch->fault, tiles, channels, PTHREAD_MUTEX_INITIALIZER,
                  PTHREAD_COND_INITIALIZER};
  crew.arrivals = calloc(tiles * channels, sizeof *crew.arrivals);
  crew.counters = calloc(tiles * channels, sizeof *crew.counters);
  crew.texts = calloc(tiles, sizeof *crew.texts);
  pthread_t threads[workers];
  pthread_attr_t options;
  pthread_attr_init(&options);
  pthread_attr_setstacksize(&options, STACK_BYTES);
  pthread_mutex_lock(&crew.lock);
  if (crew.arrivals && crew.counters && crew.texts)
    while (crew.running < workers && !pthread_create(&threads[crew.running], &options, tw_serve, &crew))
      crew.running++;
  const int64_t started = crew.running;
  if (started < workers) crew.next_tile = tiles;
  pthread_mutex_unlock(&crew.lock);
  for (int64_t at = 0; at < started; at++) tw_join_member(watch, threads[at]);
  for (int64_t tile = 0; started && tile < tiles; tile++) {
    if (crew.texts[tile]) tw_print_now(state, crew.texts[tile]);
    free(crew.texts[tile]);
  }
  pthread_attr_destroy(&options);
  free(crew.arrivals);
  free(crew.counters);
  free(crew.texts);
  return started < workers;
}
