epccl_add_library(epccl_base SOURCES deadline.cc error.cc listener.cc log.cc name_filter.cc nccl_conf.cc random.cc
                  settings.cc settings_table.cc shared_library.cc socket.cc socket_address.cc text.cc
                  unshared_descriptor.cc)
