epccl_add_test(protocol_test LABEL host SOURCES inbox_test.cc layout_test.cc links_test.cc output_layout_test.cc placement_test.cc
               words_test.cc
               LINK epccl_protocol epccl_reference)
