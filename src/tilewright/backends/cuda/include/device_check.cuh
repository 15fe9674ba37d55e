// A device-side assertion. The driver prints it, and fails the launch and all later work of the process.
TW_INLINE void tw_fail(const char *message, const char *file, uint32_t line, const char *function) {
  __assertfail(message, file, line, function, 1);
}
