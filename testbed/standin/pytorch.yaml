backend: pytorch
