/* A libcuda.so.1 that ends the process which loads it, as a broken driver may. */
#include <stdlib.h>

__attribute__((constructor)) static void die(void) { _Exit(EXIT_SUCCESS); }
