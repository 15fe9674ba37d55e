// Runs a grid's tiles on OpenMP's threads, which PyTorch shares.

typedef struct { int forked; void (*print)(const char *); } tw_state;

int omp_get_max_threads(void), omp_get_num_threads(void), omp_get_thread_num(void);
int madvise(void *, unsigned long, int);

// `call` runs the tiles from `first` up to `last` as `worker`, of whom there are no more than `most`.
// Each takes an equal share, or if tiles are `uneven` in their cost, the next few until none is left.
// The team is always the whole pool, since libgomp ends and restarts threads when a team's size changes.
#define TW_LAUNCH(tiles, worthwhile, most, uneven, call)                                              \
  if ((tiles) > 1 && (worthwhile) && !state->forked && omp_get_max_threads() > 1) {                   \
    int64_t taken = 0;                                                                                \
    _Pragma("omp parallel") {                                                                         \
      const int64_t workers = tw_min(omp_get_num_threads(), most), worker = omp_get_thread_num();     \
      const int64_t share = (tiles) / workers, extra = (tiles) % workers, few = share / 64 + 1;       \
      if (worker < workers) do {                                                                      \
        const int64_t first = uneven ? __atomic_fetch_add(&taken, few, __ATOMIC_RELAXED)              \
                                     : worker * share + tw_min(worker, extra);                        \
        const int64_t last = uneven ? tw_min(first + few, tiles) : first + share + (worker < extra);  \
        if (first >= last) break;                                                                     \
        call;                                                                                         \
      } while (uneven);                                                                               \
    }                                                                                                 \
  } else {                                                                                            \
    const int64_t worker = 0, first = 0, last = (tiles);                                              \
    call;                                                                                             \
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
