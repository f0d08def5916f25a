# The libfabric transport, on its tcp provider under a layer that makes that behave as EFA or Slingshot may.
find_library(EPCCL_FABRIC_LIBRARY NAMES libfabric.so.1)
if(NOT TARGET epccl::fabric OR CMAKE_CROSSCOMPILING OR EPCCL_SANITIZE) # libfabric is not instrumented
  return()
endif()

add_library(unruly_libfabric SHARED unruly_libfabric.cc)
target_link_libraries(unruly_libfabric PRIVATE epccl::fabric epccl_headers)
target_compile_options(unruly_libfabric PRIVATE -O0)
target_compile_definitions(unruly_libfabric PRIVATE EPCCL_FABRIC_LIBRARY="${EPCCL_FABRIC_LIBRARY}")
set(layer "${PROJECT_BINARY_DIR}/tests/unruly-libfabric")
set_target_properties(unruly_libfabric PROPERTIES OUTPUT_NAME fabric SOVERSION 1 CXX_VISIBILITY_PRESET default
                                                  LIBRARY_OUTPUT_DIRECTORY "${layer}")
add_dependencies(net_test unruly_libfabric)

# Debian's libfabric loads a library that would take over the handlers of fatal signals.
set(over_ofi EPCCL_TRANSPORT=ofi EPCCL_SOCKET_IFNAME=lo IPATH_NO_BACKTRACE=1)
set(on_tcp ${over_ofi} FI_PROVIDER=tcp)
foreach(nic tcp efa cxi)
  set(as_${nic} ${on_tcp} "LD_LIBRARY_PATH=${layer}" EPCCL_TEST_PROVIDER=${nic})
  add_test(NAME host.ofi.${nic} COMMAND net_test "--gtest_filter=RmaEndpoint.*:Libfabric.*")
  set_tests_properties(host.ofi.${nic} PROPERTIES LABELS host TIMEOUT 120 ENVIRONMENT "${as_${nic}}")
endforeach()

epccl_test_on_nodes(host ofi.efa api_test ENGINE Cpu NODES 2x2 CASES ${most} ENVIRONMENT ${small} ${as_efa})
epccl_test_on_nodes(host ofi.cxi api_test ENGINE Cpu NODES 2x2 CASES ${few}
                    ENVIRONMENT ${small} ${as_cxi} EPCCL_LINK_RING_BYTES=1)
set(failures Waiting.Abort Waiting.APeersAbort Death. Masking. Processes.)
epccl_test_on_nodes(host ofi.failures api_test ENGINE Cpu NODES 2x2 CASES ${failures}
                    ENVIRONMENT EPCCL_TEST_SMALL=1 EPCCL_LINK_RING_BYTES=256K ${as_efa})
epccl_test_on_nodes(gpu ofi api_test ENGINE Gpu NODES 2x2 CASES ${most} Graphs.Replay Masking.Survivors ENVIRONMENT ${small} ${on_tcp})

# Its verbs provider, on Soft-RoCE, whose completion queues are too short for the default number of peers.
set(on_verbs ${over_ofi} FI_PROVIDER=verbs FI_MR_CACHE_MAX_COUNT=0 EPCCL_IB_HCA=rxe0 FI_UNIVERSE_SIZE=8
             EPCCL_LINK_RING_BYTES=128K EPCCL_TEST_TIMEOUT=120)
epccl_test_on_nodes(wires ofi api_test ENGINE Cpu NODES 2x2 CASES ${few} ENVIRONMENT ${small} ${on_verbs})
epccl_test_on_nodes(wires ofi.failures api_test ENGINE Cpu NODES 2x2 CASES ${failures}
                    ENVIRONMENT EPCCL_TEST_SMALL=1 ${on_verbs})
set_tests_properties(wires.nodes.ofi.failures PROPERTIES TIMEOUT 1000)
