# The same cases again, with the ranks split into nodes (support/world.h). Creating communicators would take most of the
# time, so each entry is one process that keeps them from case to case.

# epccl_case_filter(<variable> Cpu|Gpu <cases> <cases left out>)
function(epccl_case_filter variable engine cases left_out)
  list(JOIN cases "*:${engine}/" filter)
  if(left_out)
    list(JOIN left_out "*:${engine}/" left_out)
    string(APPEND filter "*-${engine}/${left_out}")
  endif()
  set(${variable} "${engine}/${filter}*" PARENT_SCOPE)
endfunction()

# epccl_test_on_nodes(<label> <name> <program> ENGINE Cpu|Gpu NODES 2x4 CASES Smoke.* ... [EXCEPT Smoke.Routes ...]
#                     [ENVIRONMENT A=1 ...] [THROUGH <wrapper>])
function(epccl_test_on_nodes label name program)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "ENGINE;NODES;THROUGH" "CASES;EXCEPT;ENVIRONMENT")
  epccl_case_filter(filter ${arg_ENGINE} "${arg_CASES}" "${arg_EXCEPT}")
  add_test(NAME ${label}.nodes.${name} COMMAND ${arg_THROUGH} $<TARGET_FILE:${program}> "--gtest_filter=${filter}")
  set_tests_properties(${label}.nodes.${name} PROPERTIES LABELS ${label} TIMEOUT 300 SKIP_RETURN_CODE 77
    ENVIRONMENT "EPCCL_TEST_NODES=${arg_NODES};EPCCL_TRANSPORT=tcp;${arg_ENVIRONMENT}")
endfunction()

set(small EPCCL_TEST_SMALL=1 EPCCL_TEST_KEEP=1)
set(data Smoke. Property. Routing. Formats. Counters.Rows Counters.AFirstHalf Ordering. Split. TokenWeights. SharedMemory. Counting. AllToAllv. Sizes.
         Balancing.RandomSteps ReplicaTransfer.Moves)
set(own_size Smoke.OneRank Smoke.EightRanks Property.OneRank Property.ThirtyFive Formats.EverySixteenBit
             Formats.ABadGlobalScale)
# On the CPU these only repeat others.
set(gpu_only Property.WithoutTma Sizes.OneLargeBatch)
# Those that share one communicator: all operations, layouts and formats, whole and split.
set(few Smoke.AllToAllv Property.DefaultSettings Routing.Idle Routing.Duplicates Split.CallsBeyond Counting.NetRows)
set(most ${few} Smoke.RankMajor Smoke.ExpertMajor Smoke.Masked Routing.Unequal Routing.Ids Routing.MorePairs
         Routing.APlanKeeps Routing.Results Formats.EveryQuantization Formats.Narrow Ordering.TwoPlans Ordering.ManyLayers
         Ordering.CombineFollows TokenWeights.Replace SharedMemory. Counting.PeerRows Counting.HostCounts
         AllToAllv.Moves Sizes.Hidden)

foreach(shared small data own_size few most) # with tests/net
  set(${shared} ${${shared}} PARENT_SCOPE)
endforeach()

if(EPCCL_SANITIZE)
  epccl_test_on_nodes(host 3+2 api_test ENGINE Cpu NODES 3+2 CASES ${few}
                      ENVIRONMENT ${small} EPCCL_LINK_RING_BYTES=1 EPCCL_SOCKET_THREADS=2)
  return()
endif()

# ---- The CPU engine over TCP.
epccl_test_on_nodes(host 3+5 api_test ENGINE Cpu NODES 3+5 CASES ${most} ENVIRONMENT ${small} EPCCL_LINK_RING_BYTES=1)
epccl_test_on_nodes(host 2x2 api_test ENGINE Cpu NODES 2x2 CASES ${data} Layer. Arguments. EXCEPT ${own_size}
                    ENVIRONMENT ${small})
epccl_test_on_nodes(host 2x2.failures api_test ENGINE Cpu NODES 2x2
                    CASES Mismatch. Counters.OneThat Counters.WithMasking Waiting. Death. Masking. Processes. Lifecycle.
                    ENVIRONMENT EPCCL_TEST_SMALL=1 EPCCL_LINK_RING_BYTES=256K)
epccl_test_on_nodes(host interleaved.direct api_test ENGINE Cpu NODES 0,1,2,0,1 CASES ${most}
                    ENVIRONMENT ${small} EPCCL_TEST_DIRECT=1 EPCCL_SOCKET_THREADS=2)
epccl_test_on_nodes(host interleaved api_test ENGINE Cpu NODES 0,1,2,0,1 CASES ${most} ENVIRONMENT ${small})
foreach(nodes 33x1 8x8)
  epccl_test_on_nodes(host ${nodes} api_test ENGINE Cpu NODES ${nodes} CASES ${data} EXCEPT ${own_size} ${gpu_only}
                      ENVIRONMENT ${small} EPCCL_LINK_RING_BYTES=1 EPCCL_TEST_TIMEOUT=120)
  set_tests_properties(host.nodes.${nodes} PROPERTIES RUN_SERIAL ON) # its threads would starve other tests
endforeach()
epccl_test_on_nodes(host namespaces api_test ENGINE Cpu NODES 2x2 CASES ${most} Processes. ENVIRONMENT ${small}
                    THROUGH "${CMAKE_CURRENT_SOURCE_DIR}/in_two_namespaces")
epccl_test_on_nodes(host ipv6 api_test ENGINE Cpu NODES 2x2 CASES Smoke.AllToAllv Lifecycle.InitAll ENVIRONMENT ${small}
                    THROUGH "${CMAKE_CURRENT_SOURCE_DIR}/with_ipv6_only")

# ---- The CPU engine over verbs. The guest is slow, so under `rdma` each case meets each topology and each wire once.
epccl_case_filter(filter Cpu "${data}" "${own_size};${gpu_only}")
set(topologies 2x2 3+1 4x1)
foreach(nodes IN LISTS topologies)
  list(FIND topologies ${nodes} third)
  set(command "${CMAKE_CURRENT_SOURCE_DIR}/over_soft_roce" $<TARGET_FILE:api_test> ${nodes} "${filter}")
  add_test(NAME rdma.nodes.${nodes} COMMAND ${command} ${third})
  add_test(NAME wires.nodes.${nodes} COMMAND ${command})
  set_tests_properties(rdma.nodes.${nodes} PROPERTIES LABELS rdma TIMEOUT 400)
  set_tests_properties(wires.nodes.${nodes} PROPERTIES LABELS wires TIMEOUT 1000)
endforeach()

# ---- The GPU engine over TCP.
foreach(nodes 2x4 4x1)
  epccl_test_on_nodes(gpu ${nodes} api_test ENGINE Gpu NODES ${nodes} CASES ${data} Decode. Streams. Graphs.Replay Graphs.AllToAllv
                      EXCEPT ${own_size} ENVIRONMENT ${small})
  epccl_test_on_nodes(gpu ${nodes}.full_size api_test ENGINE Gpu NODES ${nodes}
                      CASES Graphs.QueuedReplays Property.DefaultSettings Smoke.ExpertMajor Smoke.Masked
                      ENVIRONMENT EPCCL_TEST_KEEP=1 EPCCL_TEST_CASES=100)
endforeach()
