#include "protocol/id_counts.h"

#include <algorithm>

#include "api/arguments.h"
#include "api/entry.h"

using namespace epccl;
using namespace epccl::api;

ncclResult_t epcclCountIds(const void* ids, ncclDataType_t idType, int64_t tokens, int topk, int experts,
                           int32_t* expertSlots, int32_t* rankTokens, uint8_t* tokenInRank, epcclComm_t comm,
                           cudaStream_t stream) {
  return enter(__func__, [&] {
    const comm::Communicator& communicator = communicatorOf(comm);
    const int ranks = communicator.ranks();
    const int idBytes = idTypeBytes(idType, "idType");
    checkRange(topk, 1, EPCCL_MAX_TOPK, "topk");
    checkRange(experts, 1, EPCCL_MAX_EXPERTS, "experts");
    checkRange(tokens, 0, kMaxIndex / std::max(topk, ranks), "tokens",
               "times topk, and times the ranks, below 2^31");
    const Buffers buffers(communicator.engine(), stream);
    buffers.need(ids, tokens > 0, "ids", idBytes);
    buffers.need(expertSlots, true, "expertSlots");
    buffers.need(rankTokens, true, "rankTokens");
    buffers.need(tokenInRank, tokens > 0, "tokenInRank");
    communicator.engine().countIds({{.tokens = tokens, .ids = ids, .idType = idType},
                                    topk,
                                    ranks,
                                    Placement<uint32_t>::make(experts, ceilDiv(experts, ranks), ranks),
                                    expertSlots,
                                    rankTokens,
                                    tokenInRank},
                                   stream);
  });
}
