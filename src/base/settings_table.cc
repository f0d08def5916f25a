#include <array>

#include "base/settings.h"

namespace epccl::settings {
namespace {

using enum Kind;

// docs/settings.md lists the same rows, and a test compares the two.
constexpr auto kTable = std::to_array<Setting>({
    {"EPCCL_DEBUG", nullptr, kChoice, "warn", "none|version|warn|info|trace",
     "This sets how much is logged to standard error."},
    {"EPCCL_TIMEOUT", nullptr, kSeconds, "600", "0.001..31536000",
     "A wait for another rank fails after this many seconds."},
    {"EPCCL_RETRY_TIMEOUT", nullptr, kSeconds, "5", "0.001..31536000",
     "A rank whose call was refused has this many seconds to make it again, before the ranks that wait for "
     "it fail."},
    {"EPCCL_DEVICE", nullptr, kChoice, "auto", "auto|cuda|host",
     "This chooses the GPU engine or the CPU engine. With auto, epccl takes the GPU if there is one."},
    {"EPCCL_SMS", nullptr, kInteger, "0", "0..1024",
     "A call that gives no SM budget uses at most this many SMs. With 0, epccl takes enough to fill the "
     "GPU's NVLinks."},
    {"EPCCL_RING_BYTES", nullptr, kBytes, "0", "0..64G",
     "A rank stages at most this many bytes of rows at a time for the ranks of its node. With 0, epccl "
     "chooses by the engine and by how many ranks share the GPU."},
    {"EPCCL_REUSE_NCCL_COMM", nullptr, kFlag, "on", "",
     "If this is on, epccl borrows the caller's NCCL communicator when every rank passes one."},
    {"EPCCL_BULK_COPY", nullptr, kFlag, "on", "",
     "If this is on, SM90 and later copy rows with TMA. If it is off, they copy as SM80 does."},
    {"EPCCL_PHASED_KERNELS", nullptr, kFlag, "on", "",
     "If this is on, small batches take kernels of lower latency. If it is off, all take the kernels for "
     "prefill."},
    {"EPCCL_PUSH_TOKENS", nullptr, kInteger, "-1", "-1..2048",
     "A batch of up to this many tokens is written straight into the peers' memory, and 0 turns that off. "
     "With -1 the limit is 256, or 48 for a call that is not split on a GPU that ranks share."},
    {"EPCCL_FIRST_STEP", nullptr, kInteger, "1", "0..4294967295",
     "Calls are numbered from this value, which lets tests make the number wrap around."},

    {"EPCCL_HOSTID", nullptr, kText, "", "",
     "Ranks with different names never share a node, so this can split one machine into several nodes. Give "
     "one name, or a list with a name for each rank."},
    {"EPCCL_P2P_DISABLE", "NCCL_P2P_DISABLE", kFlag, "off", "",
     "If this is on, the GPUs of a machine share pinned host memory and do not use peer access."},
    {"EPCCL_P2P_LEVEL", "NCCL_P2P_LEVEL", kChoice, "sys", "loc|nvl|pix|pxb|phb|sys|0|1|2|3|4|5",
     "GPUs use peer access only if they are at most this far apart, as in NCCL. The level pix counts as "
     "pxb."},
    {"EPCCL_MNNVL_ENABLE", "NCCL_MNNVL_ENABLE", kInteger, "2", "0..2",
     "Ranks share memory over multi-node NVLink never with 0, wherever there is one with 1, and only if it "
     "joins several machines with 2."},
    {"EPCCL_LINK_RING_BYTES", nullptr, kBytes, "0", "0..64G",
     "A rank has at most this many bytes in flight to other nodes. With 0 that is 4 MiB on the CPU, and on a "
     "GPU 4 MiB for each node, up to 16 MiB."},
    {"EPCCL_GPUDIRECT", nullptr, kChoice, "auto", "auto|on|off",
     "With on, the NIC reads and writes GPU memory (GPUDirect RDMA) if it passes a test of that. With auto, "
     "it must also be on the GPU's NUMA node."},
    {"EPCCL_FORCE_FLUSH", "NCCL_NET_FORCE_FLUSH", kFlag, "off", "",
     "If this is on, what a NIC has written to a GPU is flushed even where the driver says that this is not "
     "needed."},
    {"EPCCL_TOPO_FILE", "NCCL_TOPO_FILE", kText, "", "",
     "This names a topology file of NCCL's, which says where GPUs and NICs lie in a virtual machine."},
    {"EPCCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", kText, "", "",
     "Sockets use the interfaces whose names begin with an item of this list. A leading ^ excludes them "
     "instead, and a leading = asks for exact names."},
    {"EPCCL_SOCKET_THREADS", nullptr, kInteger, "0", "0..64",
     "Over TCP, this many threads serve a rank's sockets. With 0 the CPU engine takes one, and the GPU "
     "engine takes the spare cores, up to 4. The plugin's one-sided path follows it too, and takes one with "
     "0."},
    {"EPCCL_TRANSPORT", nullptr, kChoice, "auto", "auto|verbs|ofi|tcp",
     "This is the transport between nodes. With auto, epccl takes ofi (libfabric) on EFA and Slingshot, else "
     "verbs if an RDMA port is usable, and else TCP."},
    {"EPCCL_IB_DISABLE", "NCCL_IB_DISABLE", kFlag, "off", "", "If this is on, all RDMA ports are ignored."},
    {"EPCCL_IB_HCA", "NCCL_IB_HCA", kText, "", "",
     "Only the RDMA ports in this list are used. An item is a prefix, or prefix:port. A leading ^ excludes "
     "them instead, and a leading = asks for exact names."},
    {"EPCCL_IB_GID_INDEX", "NCCL_IB_GID_INDEX", kInteger, "-1", "-1..255",
     "This is the index of the GID on RoCE. With -1, epccl takes a routable RoCE v2 entry, and prefers "
     "IPv4."},
    {"EPCCL_IB_TC", "NCCL_IB_TC", kInteger, "-1", "-1..255",
     "This is the traffic class. With -1 it is that of the NCCL communicator on RoCE, and otherwise 0."},
    {"EPCCL_IB_SL", "NCCL_IB_SL", kInteger, "-1", "-1..15",
     "This is the service level. With -1 it is the NCCL communicator's traffic class on InfiniBand, and "
     "otherwise 0."},
    {"EPCCL_IB_PKEY", "NCCL_IB_PKEY", kInteger, "0", "0..65535", "This is the index of the partition key."},
    {"EPCCL_IB_TIMEOUT", "NCCL_IB_TIMEOUT", kInteger, "20", "0..31",
     "A packet is resent after 4.096 microseconds times 2 to this power. With 0 it is never resent.", true},
    {"EPCCL_IB_RETRY_CNT", "NCCL_IB_RETRY_CNT", kInteger, "7", "0..255",
     "A packet is resent at most this many times. More than 7 counts as 7.", true},
    {"EPCCL_IB_QPS_PER_CONNECTION", "NCCL_IB_QPS_PER_CONNECTION", kInteger, "1", "1..128",
     "This many queue pairs share a connection's traffic. The sender's value counts.", true},
    {"EPCCL_IB_PCI_RELAXED_ORDERING", "NCCL_IB_PCI_RELAXED_ORDERING", kInteger, "2", "0..2",
     "With 1 or 2, payloads use PCIe relaxed ordering where the device has it. With 0 they do not."},
    {"EPCCL_IB_ADDR_RANGE", "NCCL_IB_ADDR_RANGE", kText, "", "",
     "On RoCE, epccl prefers a GID in this subnet, such as 10.1.0.0/16."},
    {"EPCCL_IB_ADDR_FAMILY", "NCCL_IB_ADDR_FAMILY", kChoice, "af_inet", "af_inet|af_inet6",
     "On RoCE, epccl prefers a GID of this address family."},
    {"EPCCL_IB_ROCE_VERSION_NUM", "NCCL_IB_ROCE_VERSION_NUM", kInteger, "2", "1..2",
     "On RoCE, epccl prefers a GID of this RoCE version."},
    {"EPCCL_IB_ECE_ENABLE", "NCCL_IB_ECE_ENABLE", kFlag, "on", "",
     "If this is on, NICs may agree on their vendor's features, such as congestion control (ECE)."},
    {"EPCCL_IB_ADAPTIVE_ROUTING", "NCCL_IB_ADAPTIVE_ROUTING", kInteger, "-1", "-1..1",
     "With 1, writes of over 8 KiB are sent so that switches can route them adaptively. With -1 that is done "
     "only on InfiniBand."},
    {"EPCCL_IB_DATA_DIRECT", "NCCL_IB_DATA_DIRECT", kFlag, "on", "",
     "If this is on, a NIC that has a direct PCIe path to the GPU uses it (ConnectX-8's Data Direct)."},
    {"EPCCL_IB_BYTES_IN_FLIGHT", nullptr, kBytes, "0", "0..64G",
     "A rank has at most this many unacknowledged bytes of rows on a NIC, and 0 sets no limit. The plugin "
     "ignores it."},
    {"EPCCL_CROSS_NIC", "NCCL_CROSS_NIC", kInteger, "2", "0..2",
     "NICs of different rails are connected never with 0, always with 1, and if a test at creation succeeds "
     "with 2. The plugin ignores it."},
});

}  // namespace

std::span<const Setting> table() { return kTable; }

}  // namespace epccl::settings
