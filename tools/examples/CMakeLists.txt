if(MPI_C_FOUND AND TARGET epccl::nccl)
  add_executable(moe_step moe_step.c)
  target_link_libraries(moe_step PRIVATE epccl epccl::nccl epccl::cudart MPI::MPI_C)
endif()

add_executable(serve_on serve_on.c)
target_link_libraries(serve_on PRIVATE epccl epccl::cudart)
