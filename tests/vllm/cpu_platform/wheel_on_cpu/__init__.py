def register():
    return "wheel_on_cpu.platform.WheelOnCpu"
