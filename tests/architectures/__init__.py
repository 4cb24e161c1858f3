"""A tiny random-weight checkpoint of each multimodal architecture in `transformers`, made with no download."""
