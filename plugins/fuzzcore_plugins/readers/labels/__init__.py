"""Reading the boxes and masks that `--label` names, for a folder or a table of images.

`reader` tells the formats apart, `matching` finds each image's labels, and `coco`, `yolo`, `voc`
and `masks` each read one format.
"""
