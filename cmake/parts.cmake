# A library can be built without Python, MPI or libfabric, but the tests would then pass without having tried them. So the
# cause is kept in left-out/<part> of the build folder, and the Makefile's targets that need the part fail with it.

set(EPCCL_LEFT_OUT "${PROJECT_BINARY_DIR}/left-out")
file(REMOVE_RECURSE "${EPCCL_LEFT_OUT}")

# epccl_leave_out(<part> <cause and remedy> <the flag that turns the part off>)
function(epccl_leave_out part cause flag)
  message(STATUS "${cause}")
  file(WRITE "${EPCCL_LEFT_OUT}/${part}" "${cause}\nTo go on without it, add CMAKE_FLAGS=${flag}.\n")
endfunction()
