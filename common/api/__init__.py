"""The messages of the native and batch APIs. The router and `triptych.client` share them."""
