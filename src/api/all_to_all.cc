#include "api/arguments.h"
#include "api/entry.h"

using namespace epccl;
using namespace epccl::api;

ncclResult_t epcclAllToAllv(const void* sendBuffer, int64_t sendCapacity, const int64_t* sendCounts,
                            void* recvBuffer, int64_t recvCapacity, int64_t* recvCounts, ncclDataType_t type,
                            epcclComm_t comm, cudaStream_t stream) {
  return enterCollective(__func__, comm, [&] {
    comm::Communicator& communicator = communicatorOf(comm);
    communicator.status().check();
    communicator.inFlightCalls().checkRoom();

    const int elementBytes = typeBytes(type, "type");
    CallCommon common{.half = Half::kWhole, .tiling = tileAllToAll(communicator.map())};
    common.fields[kFieldOperation] = static_cast<uint32_t>(Operation::kAllToAllv);
    common.fields[kFieldType] = type;

    // Each peer's share may end in a partial tile.
    const int64_t most = (kMaxIndex - communicator.ranks()) * common.tiling.tileBytes / elementBytes;
    checkRange(sendCapacity, 0, most, "sendCapacity");
    checkRange(recvCapacity, 0, most, "recvCapacity");
    const Buffers buffers(communicator.engine(), stream);
    buffers.need(sendBuffer, sendCapacity > 0, "sendBuffer", elementBytes);
    buffers.need(recvBuffer, recvCapacity > 0, "recvBuffer", elementBytes);
    buffers.need(sendCounts, true, "sendCounts");
    buffers.allow(recvCounts, true, "recvCounts");
    checkApart(sendBuffer, sendCapacity * elementBytes, recvBuffer, recvCapacity * elementBytes,
               "sendBuffer and recvBuffer");
    const size_t countsBytes = recvCounts != nullptr ? communicator.ranks() * sizeof(int64_t) : 0;
    checkApart(sendCounts, countsBytes, recvCounts, countsBytes, "sendCounts and recvCounts");

    communicator.allToAll({common, static_cast<const std::byte*>(sendBuffer), sendCounts, sendCapacity,
                           static_cast<std::byte*>(recvBuffer), recvCounts, recvCapacity, elementBytes},
                          stream);
  });
}
