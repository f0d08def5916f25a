# Everything but the checks, which live in epccl_reference, is bookkeeping that need not be fast.
if(NOT EPCCL_SANITIZE)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)
  set_source_files_properties(options.cc report.cc PROPERTIES COMPILE_OPTIONS -O0)
endif()

epccl_add_library(epccl_perf
  SOURCES all_to_all_workload.cc bare_transport.cc device.cc launchers.cc measure.cc moe_data.cc moe_workload.cc
          nccl_exchange.cc nccl_moe.cc options.cc processes.cc rank.cc replica_work.cc report.cc row_kernels.cu rows.cc
          sweep.cc waits.cc
  LINK epccl epccl_reference epccl_net epccl_topology epccl_protocol epccl::cudart)
target_link_libraries(epccl_perf PRIVATE epccl::cli11 epccl::json)
target_compile_definitions(epccl_perf PRIVATE EPCCL_BIN_TO_LIB="${EPCCL_BIN_TO_LIB}"
                                              EPCCL_NCCL_LIBRARY="${EPCCL_NCCL_LIBRARY}")

epccl_add_tool(epccl-perf SOURCES main.cc LINK epccl_perf)

if(MPI_C_FOUND)
  add_library(epccl-perf-mpi MODULE mpi_module.cc)
  target_link_libraries(epccl-perf-mpi PRIVATE MPI::MPI_C)
  target_compile_definitions(epccl-perf-mpi PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  set_target_properties(epccl-perf-mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  add_dependencies(epccl-perf epccl-perf-mpi)
  install(TARGETS epccl-perf-mpi LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
endif()
