"""One segmentation job, from input images to results. `job.run_job` runs its four stages.

1. `plan` lists the images as work items, each with a cache key.
2. `infer` segments the items that the result cache lacks.
3. `classify` assigns a class id to every object.
4. `export` writes the result files, if the job has an output directory.
"""
