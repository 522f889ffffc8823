"""The host's side of each skeleton in cuda_src/skeletons: from shapes and strides to launches."""
