def descriptor_arguments(*a):
    raise NotImplementedError
