// Runs a grid's tiles on OpenMP's threads, which PyTorch shares.

#include "state.h"
#include "stack.h"

int omp_get_max_threads(void), omp_get_num_threads(void), omp_get_thread_num(void);
int madvise(void *, unsigned long, int);

typedef struct tw_watch tw_watch;
typedef struct tw_launch {
  // Runs the tiles from `first` up to `last` as `worker`, of whom there are no more than `most`.
  void (*run)(const void *arguments, int64_t worker, int64_t first, int64_t last);
  const void *arguments;
  // Each worker takes an equal share, or if tiles are `uneven` in their cost, the next few until none is left.
  int64_t tiles, most, uneven;
  // For tiles that may never end: each thread calls this when it has run its own (watch.h).
  void (*join)(tw_watch *watch, int64_t *finished);
  tw_watch *watch;
  int64_t taken, finished;
} tw_launch;
typedef struct { tw_launch *launch; int64_t worker, workers; } tw_worker;

TW_GLUE void tw_work(void *given) {
  const tw_worker me = *(tw_worker *)given;
  tw_launch *launch = me.launch;
  const int64_t tiles = launch->tiles;
  const int64_t share = tiles / me.workers, extra = tiles % me.workers, few = share / 64 + 1;
  do {
    const int64_t first = launch->uneven ? __atomic_fetch_add(&launch->taken, few, __ATOMIC_RELAXED)
                                         : me.worker * share + tw_min(me.worker, extra);
    const int64_t last = launch->uneven ? tw_min(first + few, tiles) : first + share + (me.worker < extra);
    if (first >= last) break;
    launch->run(launch->arguments, me.worker, first, last);
  } while (launch->uneven);
}

#define TW_IS_PARALLEL(tiles, worthwhile) ((tiles) > 1 && (worthwhile) && !state->forked && omp_get_max_threads() > 1)

// Returns nonzero if a thread had no memory for its stack.
// The team is always the whole pool, since libgomp ends and restarts threads when a team's size changes.
TW_GLUE int tw_run_tiles(const tw_state *state, tw_launch *launch) {
  int failed = 0;
#pragma omp parallel
  {
    tw_worker me = {launch, omp_get_thread_num(), tw_min(omp_get_num_threads(), launch->most)};
    // The first worker is the calling thread, which is on its kernel stack already.
    if (me.worker == 0) tw_work(&me);
    else if (me.worker < me.workers && tw_on_other_stack(state, tw_work, &me))
      __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
    if (launch->join) launch->join(launch->watch, &launch->finished);
  }
  return failed;
}

// Page faults cost more than the kernel does on a large new result; huge pages make them 512 times rarer.
static inline void tw_prefer_huge_pages(void *data, int64_t bytes) {
#ifdef __linux__
  enum { HUGE_PAGE = 2 << 20, MADV_HUGEPAGE = 14 };
  const uintptr_t start = ((uintptr_t)data + HUGE_PAGE - 1) & -(uintptr_t)HUGE_PAGE;
  const uintptr_t end = ((uintptr_t)data + bytes) & -(uintptr_t)HUGE_PAGE;
  if (bytes >= 2 * HUGE_PAGE) madvise((void *)start, end - start, MADV_HUGEPAGE);
#endif
}
