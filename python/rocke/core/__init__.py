"""The IR and its lowering, under the names that rocKE programs use."""
