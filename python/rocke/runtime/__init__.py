"""The runtime under the names that rocKE programs use."""
