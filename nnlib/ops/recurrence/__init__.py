"""The fused operation that implements recurrent layers."""
