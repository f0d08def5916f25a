/* What the manual's C examples take as given. */
#pragma once

#include <epccl.h>

#define MPI_BYTE 1
#define MPI_COMM_WORLD 2
int MPI_Bcast(void* buffer, int count, int type, int root, int communicator);
void runExperts();

extern int rank, ranks, nranks;
extern int64_t tokens;
extern size_t count;
extern cudaStream_t stream;
extern ncclComm_t nccl, ncclComm;
extern epcclUniqueId id;
extern epcclComm_t comm;
extern epcclPlan_t plan, a, b;
extern epcclDispatchIn_t in, inA, inB;
extern epcclDispatchOut_t out, outA, outB;
extern epcclCombineIn_t back;
extern epcclCombineOut_t result;
extern void *x, *y, *received, *expertOutput, *gradient;
extern int64_t* ids;
extern int32_t* offsets;
extern float* weights;
extern int32_t* table;
extern int64_t* places;
extern void *ownWeights, *spareWeights, *ownGradients, *spareGradients;
