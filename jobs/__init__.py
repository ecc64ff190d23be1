"""One module for each batch job: `ray job submit --working-dir . -- python -m jobs.NAME FLAGS`."""
