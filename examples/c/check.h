/* Ends the program with rocke's message if a call fails. */
#ifndef CHECK_H
#define CHECK_H

#include <rocke/base.h>
#include <stdio.h>
#include <stdlib.h>

static inline void check(rocke_status status) {
  if (status == ROCKE_OK) return;
  fprintf(stderr, "error %d: %s\n", (int)status, rocke_last_error());
  exit(1);
}

#endif
