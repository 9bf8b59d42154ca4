"""The gated delta rule of Gated DeltaNet, and the recurrent state that it keeps."""
