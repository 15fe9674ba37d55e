// What a kernel has to say: a failed check, or a print.

enum { TW_FAULT_VALUES = 4 };
typedef struct { int64_t check, values[TW_FAULT_VALUES]; } tw_fault;

// The first failure of a call is the one that is reported. Checks count from one.
TW_OUTLINE __attribute__((cold)) void tw_fail(tw_fault *fault, tw_fault found) {
  if (__sync_bool_compare_and_swap(&fault->check, 0, found.check))
    for (int at = 0; at < TW_FAULT_VALUES; at++) fault->values[at] = found.values[at];
}

// The caller asks for the values after the entry point has answered, on the same thread.
static __thread tw_fault tw_last_fault;
const int64_t *tw_fault_values(void) { return tw_last_fault.values; }

double fabs(double);
int snprintf(char *, unsigned long, const char *, ...);
#define tw_print_now(state, text) tw_on_other_stack(state, (tw_task *)(state)->print, text)
// On the heap, as a text may be longer than a thread's stack.
#define TW_PRINT(show, size, ...)                       \
  {                                                     \
    char *text = __builtin_malloc(size);                \
    if (text) snprintf(text, size, __VA_ARGS__), show;  \
    __builtin_free(text);                               \
  }
