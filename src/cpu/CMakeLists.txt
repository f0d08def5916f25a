epccl_add_library(epccl_cpu
  SOURCES all_to_all.cc combine.cc delivery.cc dispatch.cc dispatch_links.cc engine.cc headers.cc memory.cc
          output_layout.cc pair_sums.cc records.cc relay_sums.cc ring.cc routing.cc row_kernels.cc row_kernels_avx2.cc
          staging.cc step.cc token_sums.cc
  LINK epccl_protocol epccl_base)
