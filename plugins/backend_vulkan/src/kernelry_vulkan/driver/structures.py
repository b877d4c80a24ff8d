"""Vulkan's structures, by the specification's names. A field `_` spans some that we never use."""

import ctypes
import itertools
import re
from typing import Any

#: Handles of 64 bits are `long`; a dispatchable handle is a `pointer`.
TYPES: dict[str, Any] = {
    "int": ctypes.c_uint32,
    "long": ctypes.c_uint64,
    "size": ctypes.c_size_t,
    "float": ctypes.c_float,
    "byte": ctypes.c_uint8,
    "char": ctypes.c_char,
    "pointer": ctypes.c_void_p,
}
STRUCTURES: dict[str, type["Structure"]] = {}

# Each row is a name, its sType if it starts with that and pNext, and its other fields.
_TABLE = """
ApplicationInfo 0: pointer pApplicationName, int applicationVersion, pointer pEngineName,
    int engineVersion apiVersion
InstanceCreateInfo 1: int flags, pointer pApplicationInfo, int enabledLayerCount,
    pointer ppEnabledLayerNames, int enabledExtensionCount, pointer ppEnabledExtensionNames
ExtensionProperties: char extensionName[256], int specVersion
PhysicalDeviceLimits: int _[11], long _[2], int _[38] maxComputeSharedMemorySize
    maxComputeWorkGroupCount[3] maxComputeWorkGroupInvocations maxComputeWorkGroupSize[3] _[13],
    size minMemoryMapAlignment, long _ minUniformBufferOffsetAlignment _, int _[22],
    float timestampPeriod, int _[12], long _[3]
PhysicalDeviceProperties: int apiVersion driverVersion vendorID deviceID deviceType,
    char deviceName[256], byte pipelineCacheUUID[16], PhysicalDeviceLimits limits, int _[5]
PhysicalDeviceProperties2 1000059001: PhysicalDeviceProperties properties
PhysicalDeviceVulkan11Properties 50: byte _[40], int _[2] subgroupSize subgroupSupportedStages
    subgroupSupportedOperations _[6], long maxMemoryAllocationSize
PhysicalDeviceDriverProperties 1000196000: int driverID, char driverName[256] driverInfo[256],
    byte _[4]
PhysicalDeviceFloatControlsProperties 1000197000: int denormBehaviorIndependence
    roundingModeIndependence shaderSignedZeroInfNanPreserveFloat16
    shaderSignedZeroInfNanPreserveFloat32 shaderSignedZeroInfNanPreserveFloat64
    shaderDenormPreserveFloat16 shaderDenormPreserveFloat32 shaderDenormPreserveFloat64 _[3]
    shaderRoundingModeRTEFloat16 shaderRoundingModeRTEFloat32 shaderRoundingModeRTEFloat64 _[3]
PhysicalDeviceSubgroupSizeControlProperties 1000225000: int minSubgroupSize maxSubgroupSize
    maxComputeWorkgroupSubgroups requiredSubgroupSizeStages
PhysicalDeviceMaintenance4Properties 1000413001: long maxBufferSize
PhysicalDeviceCooperativeMatrixPropertiesKHR 1000506002: int cooperativeMatrixSupportedStages
PhysicalDeviceShaderSMBuiltinsPropertiesNV 1000154001: int shaderSMCount _
PhysicalDeviceShaderCoreProperties2AMD 1000227000: int _ activeComputeUnitCount
CooperativeMatrixPropertiesKHR 1000506001: int MSize NSize KSize AType BType CType ResultType
    saturatingAccumulation scope
PhysicalDeviceFeatures: int _[39] shaderFloat64 shaderInt64 shaderInt16 _[13]
PhysicalDeviceFeatures2 1000059000: PhysicalDeviceFeatures features
PhysicalDeviceVulkan11Features 49: int storageBuffer16BitAccess _[11]
PhysicalDeviceVulkan12Features 51: int _[2] storageBuffer8BitAccess _[4] shaderFloat16 shaderInt8
    _[29] bufferDeviceAddress _[2] vulkanMemoryModel vulkanMemoryModelDeviceScope _[4]
PhysicalDeviceSubgroupSizeControlFeatures 1000225002: int subgroupSizeControl computeFullSubgroups
PhysicalDeviceShaderIntegerDotProductFeatures 1000280000: int shaderIntegerDotProduct
PhysicalDeviceShaderAtomicFloatFeaturesEXT 1000260000: int _ shaderBufferFloat32AtomicAdd _[10]
PhysicalDeviceCooperativeMatrixFeaturesKHR 1000506000: int cooperativeMatrix _
PhysicalDeviceShaderBfloat16FeaturesKHR 1000141000: int shaderBFloat16Type _
    shaderBFloat16CooperativeMatrix
QueueFamilyProperties: int queueFlags queueCount timestampValidBits _[3]
MemoryType: int propertyFlags heapIndex
MemoryHeap: long size, int flags
PhysicalDeviceMemoryProperties: int memoryTypeCount, MemoryType memoryTypes[32],
    int memoryHeapCount, MemoryHeap memoryHeaps[16]
DeviceQueueCreateInfo 2: int flags queueFamilyIndex queueCount, pointer pQueuePriorities
DeviceCreateInfo 3: int flags queueCreateInfoCount, pointer pQueueCreateInfos,
    int enabledLayerCount, pointer ppEnabledLayerNames, int enabledExtensionCount,
    pointer ppEnabledExtensionNames pEnabledFeatures
BufferCreateInfo 12: int flags, long size, int usage sharingMode queueFamilyIndexCount,
    pointer pQueueFamilyIndices
MemoryRequirements: long size alignment, int memoryTypeBits
MemoryAllocateInfo 5: long allocationSize, int memoryTypeIndex
MemoryAllocateFlagsInfo 1000060000: int flags deviceMask
BufferDeviceAddressInfo 1000244001: long buffer
BufferCopy: long srcOffset dstOffset size
DescriptorSetLayoutBinding: int binding descriptorType descriptorCount stageFlags,
    pointer pImmutableSamplers
DescriptorSetLayoutCreateInfo 32: int flags bindingCount, pointer pBindings
DescriptorPoolSize: int type descriptorCount
DescriptorPoolCreateInfo 33: int flags maxSets poolSizeCount, pointer pPoolSizes
DescriptorSetAllocateInfo 34: long descriptorPool, int descriptorSetCount, pointer pSetLayouts
DescriptorBufferInfo: long buffer offset range
WriteDescriptorSet 35: long dstSet, int dstBinding dstArrayElement descriptorCount descriptorType,
    pointer pImageInfo pBufferInfo pTexelBufferView
PipelineLayoutCreateInfo 30: int flags setLayoutCount, pointer pSetLayouts,
    int pushConstantRangeCount, pointer pPushConstantRanges
ShaderModuleCreateInfo 16: int flags, size codeSize, pointer pCode
PipelineCacheCreateInfo 17: int flags, size initialDataSize, pointer pInitialData
PipelineShaderStageRequiredSubgroupSizeCreateInfo 1000225001: int requiredSubgroupSize
PipelineShaderStageCreateInfo 18: int flags stage, long module, pointer pName pSpecializationInfo
ComputePipelineCreateInfo 29: int flags, PipelineShaderStageCreateInfo stage,
    long layout basePipelineHandle, int basePipelineIndex
CommandPoolCreateInfo 39: int flags queueFamilyIndex
CommandBufferAllocateInfo 40: long commandPool, int level commandBufferCount
CommandBufferInheritanceInfo 41: long renderPass, int subpass, long framebuffer, int _[3]
CommandBufferBeginInfo 42: int flags, pointer pInheritanceInfo
MemoryBarrier 46: int srcAccessMask dstAccessMask
SubmitInfo 4: int waitSemaphoreCount, pointer pWaitSemaphores pWaitDstStageMask,
    int commandBufferCount, pointer pCommandBuffers, int signalSemaphoreCount,
    pointer pSignalSemaphores
FenceCreateInfo 8: int flags
QueryPoolCreateInfo 11: int flags queryType queryCount pipelineStatistics
"""


class Structure(ctypes.Structure):
    """A structure that keeps alive what its pointers were given, and is passed by reference."""

    kind: int | None
    pointers: frozenset[str]

    def __init__(self, **fields: Any) -> None:
        super().__init__(*(() if self.kind is None else (self.kind,)))
        self._kept = fields
        for name, given in fields.items():
            getattr(type(self), name)  # ctypes would take a misspelled name for a new attribute.
            is_pointed_to = name in self.pointers and given is not None
            setattr(self, name, ctypes.addressof(given) if is_pointed_to else given)

    @property
    def _as_parameter_(self) -> Any:
        return ctypes.byref(self)


def new(name: str, /, **fields: Any) -> Any:
    """Return a structure that is zero but for these fields. A pointer takes a ctypes object."""
    return STRUCTURES[name](**fields)


def chain(*structures: Any) -> Any:
    """Link structures by their `pNext`, and return the first. The caller keeps them all alive."""
    for first, second in itertools.pairwise(structures):
        first.pNext = ctypes.addressof(second)
    return structures[0]


def _define(row: str) -> None:
    head, listing = row.split(":")
    name, *kind = head.split()
    fields = []
    for group in ("int sType, pointer pNext," * len(kind) + listing).split(","):
        type_name, *members = group.split()
        base = TYPES.get(type_name) or STRUCTURES[type_name]
        for member, _, count in (each.partition("[") for each in members):
            fields.append((member, base * int(count[:-1]) if count else base))
    pointers = frozenset(member for member, of in fields if of is ctypes.c_void_p)
    members_ = {"_fields_": fields, "kind": int(kind[0]) if kind else None, "pointers": pointers}
    STRUCTURES[name] = type(name, (Structure,), members_)


for _row in re.split(r"\n(?=\w)", _TABLE.strip()):
    _define(_row)
