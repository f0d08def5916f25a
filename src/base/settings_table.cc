#include <array>

#include "base/settings.h"

namespace epccl::settings {
namespace {

using enum Kind;

// docs/settings.md lists the same rows, and a test compares the two.
constexpr auto kTable = std::to_array<Setting>({
    {"EPCCL_DEBUG", nullptr, kChoice, "warn", "none|version|warn|info|trace",
     "How much is logged to standard error."},
    {"EPCCL_TIMEOUT", nullptr, kSeconds, "600", "0.001..31536000",
     "How long a wait for another rank may last."},
    {"EPCCL_RETRY_TIMEOUT", nullptr, kSeconds, "5", "0.001..31536000",
     "How long other ranks wait for a rank whose call was refused to make it again."},
    {"EPCCL_DEVICE", nullptr, kChoice, "auto", "auto|cuda|host",
     "The engine; auto takes the GPU where there is one."},
    {"EPCCL_SMS", nullptr, kInteger, "0", "0..1024", "Default SM budget of a call; 0 is automatic."},
    {"EPCCL_RING_BYTES", nullptr, kBytes, "0", "0..64G", "Depth of the rings; 0 follows the route."},
    {"EPCCL_REUSE_NCCL_COMM", nullptr, kFlag, "on", "",
     "Use the caller's NCCL communicator when every rank passes one."},
    {"EPCCL_BULK_COPY", nullptr, kFlag, "on", "",
     "Use TMA copies on SM90 and later; off selects the SM80 vector path."},
    {"EPCCL_PHASED_KERNELS", nullptr, kFlag, "on", "",
     "Let small batches be pushed, or take the one-shot kernels, for lower latency."},
    {"EPCCL_PUSH_TOKENS", nullptr, kInteger, "-1", "-1..2048",
     "The largest batch that a rank pushes to its peers, or 0 for none. With -1 it is 256, or 48 in a whole "
     "call "
     "on a GPU that ranks share."},
    {"EPCCL_FIRST_STEP", nullptr, kInteger, "1", "0..4294967295",
     "First sequence number, to test wrap-around."},

    {"EPCCL_HOSTID", nullptr, kText, "", "",
     "Splits a machine: ranks with different names never share a node. One name, or one for each rank."},
    {"EPCCL_P2P_DISABLE", "NCCL_P2P_DISABLE", kFlag, "off", "",
     "Use no peer access: the GPUs of a machine share pinned host memory instead."},
    {"EPCCL_P2P_LEVEL", "NCCL_P2P_LEVEL", kChoice, "sys", "loc|nvl|pix|pxb|phb|sys|0|1|2|3|4|5",
     "How far apart GPUs may be for peer access, as in NCCL; pix counts as pxb."},
    {"EPCCL_MNNVL_ENABLE", "NCCL_MNNVL_ENABLE", kInteger, "2", "0..2",
     "Share memory over multi-node NVLink: 0 never, 1 wherever there is one, 2 if that joins machines."},
    {"EPCCL_LINK_RING_BYTES", nullptr, kBytes, "0", "0..64G",
     "Bytes that a rank may have in flight to other nodes; 0 follows the engine and the nodes."},
    {"EPCCL_GPUDIRECT", nullptr, kChoice, "auto", "auto|on|off",
     "Link rings in GPU memory, where the NIC proves that it can reach them; auto not across NUMA nodes."},
    {"EPCCL_FORCE_FLUSH", "NCCL_NET_FORCE_FLUSH", kFlag, "off", "",
     "Flush what a NIC has written to a GPU, even where the driver says that none is needed."},
    {"EPCCL_TOPO_FILE", "NCCL_TOPO_FILE", kText, "", "",
     "A topology file of NCCL's, which says where GPUs and NICs lie in a virtual machine."},
    {"EPCCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", kText, "", "",
     "Interfaces for sockets: a list of prefixes, after ^ to exclude or = for exact names."},
    {"EPCCL_SOCKET_THREADS", nullptr, kInteger, "0", "0..64",
     "Threads that serve a rank's sockets, over TCP; 0 is one on the CPU, and beside a GPU the spare cores, "
     "up to 4."},
    {"EPCCL_TRANSPORT", nullptr, kChoice, "auto", "auto|verbs|ofi|tcp",
     "The transport between nodes; auto takes ofi (libfabric) on EFA and Slingshot, and else verbs where an "
     "RDMA port is usable."},
    {"EPCCL_IB_DISABLE", "NCCL_IB_DISABLE", kFlag, "off", "", "Ignore all RDMA ports."},
    {"EPCCL_IB_HCA", "NCCL_IB_HCA", kText, "", "",
     "RDMA ports to use: a list of prefix or prefix:port, after ^ to exclude or = for exact names."},
    {"EPCCL_IB_GID_INDEX", "NCCL_IB_GID_INDEX", kInteger, "-1", "-1..255",
     "The GID on RoCE; -1 takes a routable RoCE v2 entry, IPv4 first."},
    {"EPCCL_IB_TC", "NCCL_IB_TC", kInteger, "-1", "-1..255",
     "Traffic class; -1 takes the NCCL communicator's on RoCE, or else 0."},
    {"EPCCL_IB_SL", "NCCL_IB_SL", kInteger, "-1", "-1..15",
     "Service level; -1 takes the NCCL communicator's traffic class on InfiniBand, or else 0."},
    {"EPCCL_IB_PKEY", "NCCL_IB_PKEY", kInteger, "0", "0..65535", "Index of the partition key."},
    {"EPCCL_IB_TIMEOUT", "NCCL_IB_TIMEOUT", kInteger, "20", "0..31",
     "A packet is resent after 4.096 microseconds times 2 to this power; 0 is never.", true},
    {"EPCCL_IB_RETRY_CNT", "NCCL_IB_RETRY_CNT", kInteger, "7", "0..255",
     "How often a packet is resent; more than 7 counts as 7.", true},
    {"EPCCL_IB_QPS_PER_CONNECTION", "NCCL_IB_QPS_PER_CONNECTION", kInteger, "1", "1..128",
     "Queue pairs that share a connection's traffic; the sender's value counts.", true},
    {"EPCCL_IB_PCI_RELAXED_ORDERING", "NCCL_IB_PCI_RELAXED_ORDERING", kInteger, "2", "0..2",
     "PCIe relaxed ordering for payloads: 0 is off; 1 and 2 use it where the device has it."},
    {"EPCCL_IB_ADDR_RANGE", "NCCL_IB_ADDR_RANGE", kText, "", "",
     "On RoCE, prefer a GID in this subnet, such as 10.1.0.0/16."},
    {"EPCCL_IB_ADDR_FAMILY", "NCCL_IB_ADDR_FAMILY", kChoice, "af_inet", "af_inet|af_inet6",
     "On RoCE, prefer a GID of this family."},
    {"EPCCL_IB_ROCE_VERSION_NUM", "NCCL_IB_ROCE_VERSION_NUM", kInteger, "2", "1..2",
     "On RoCE, prefer a GID of this version."},
    {"EPCCL_IB_ECE_ENABLE", "NCCL_IB_ECE_ENABLE", kFlag, "on", "",
     "Let NICs agree on their vendor's features, such as congestion control (ECE)."},
    {"EPCCL_IB_ADAPTIVE_ROUTING", "NCCL_IB_ADAPTIVE_ROUTING", kInteger, "-1", "-1..1",
     "Send writes of over 8 KiB so that switches can route them adaptively; -1 does on InfiniBand."},
    {"EPCCL_IB_DATA_DIRECT", "NCCL_IB_DATA_DIRECT", kFlag, "on", "",
     "Reach the GPU by a NIC's direct PCIe path, where it has one (ConnectX-8's Data Direct)."},
    {"EPCCL_IB_BYTES_IN_FLIGHT", nullptr, kBytes, "0", "0..64G",
     "Unacknowledged bytes of rows that a rank may have on a NIC; 0 is no limit. Not for the plugin."},
    {"EPCCL_CROSS_NIC", "NCCL_CROSS_NIC", kInteger, "2", "0..2",
     "Connect NICs of different rails: 0 never, 1 always, 2 if a test at creation succeeds. Not for the "
     "plugin."},
});

}  // namespace

std::span<const Setting> table() { return kTable; }

}  // namespace epccl::settings
