"""From media URLs and uploads to the pieces that encoders take."""
