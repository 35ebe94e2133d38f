"""The files that every run leaves for `floa-report`, and the recorder of a user's own app. No Flower."""
