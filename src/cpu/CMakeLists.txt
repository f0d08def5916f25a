epccl_add_library(epccl_cpu
  SOURCES all_to_all.cc balance.cc combine.cc combine_relay.cc dispatch.cc dispatch_relay.cc engine.cc memory.cc
          replica_transfer.cc routing/router.cc rows/combine_rows.cc rows/counter_watch.cc rows/delivery.cc
          rows/output_layout.cc rows/records.cc simd/row_kernels.cc simd/row_kernels_avx2.cc step/faults.cc
          step/header_exchange.cc step/membership.cc step/step.cc step/timeout.cc
  LINK epccl_protocol epccl_base)
