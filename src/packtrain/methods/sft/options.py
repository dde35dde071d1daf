from packtrain.config.training import TrainingOptions


class SftOptions(TrainingOptions):
    pass
