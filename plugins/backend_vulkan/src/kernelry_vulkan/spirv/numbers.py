"""The numbers that the SPIR-V specification gives to what we emit."""

from enum import IntEnum


def _numbered(listing: str) -> dict[str, int]:
    return {name: int(number) for name, number in (each.split("=") for each in listing.split())}


OPCODES = _numbered("""
    Undef=1 Extension=10 ExtInstImport=11 ExtInst=12 MemoryModel=14 EntryPoint=15 ExecutionMode=16
    Capability=17 TypeVoid=19 TypeBool=20 TypeInt=21 TypeFloat=22 TypeVector=23 TypeArray=28
    TypeRuntimeArray=29 TypeStruct=30 TypePointer=32 TypeFunction=33 ConstantTrue=41
    ConstantFalse=42 Constant=43 ConstantComposite=44 Function=54 FunctionEnd=56 Variable=59 Load=61
    Store=62 AccessChain=65 Decorate=71 MemberDecorate=72 VectorExtractDynamic=77
    CompositeConstruct=80 CompositeExtract=81 CompositeInsert=82
    ConvertFToU=109 ConvertFToS=110 ConvertSToF=111
    ConvertUToF=112 UConvert=113 SConvert=114 FConvert=115 Bitcast=124 SNegate=126 FNegate=127
    IAdd=128 FAdd=129 ISub=130 FSub=131 IMul=132 FMul=133 UDiv=134 FDiv=136 UMod=137
    UMulExtended=151 LogicalEqual=164 LogicalNotEqual=165 LogicalOr=166 LogicalAnd=167
    LogicalNot=168 Select=169 IEqual=170 INotEqual=171 ULessThan=176 SLessThan=177
    ULessThanEqual=178 SLessThanEqual=179 FOrdEqual=180 FUnordNotEqual=183 FOrdLessThan=184
    FOrdLessThanEqual=188 ShiftRightLogical=194 ShiftRightArithmetic=195 ShiftLeftLogical=196
    BitwiseOr=197 BitwiseXor=198 BitwiseAnd=199 Not=200 ControlBarrier=224 AtomicLoad=227
    AtomicStore=228 AtomicCompareExchange=230 AtomicIAdd=234 AtomicSMin=236 AtomicUMin=237
    AtomicSMax=238 AtomicUMax=239 LoopMerge=246 SelectionMerge=247 Label=248 Branch=249
    BranchConditional=250 Return=253 GroupNonUniformBallot=339 GroupNonUniformShuffle=345 SDot=4450
    UDot=4451 TypeCooperativeMatrixKHR=4456 CooperativeMatrixLoadKHR=4457
    CooperativeMatrixStoreKHR=4458 CooperativeMatrixMulAddKHR=4459 AtomicFAddEXT=6035
""")

#: The instructions of the set GLSL.std.450.
EXTENDED = _numbered("""
    RoundEven=2 Trunc=3 FAbs=4 Floor=8 Ceil=9 Exp=27 Exp2=29 Sqrt=31 InverseSqrt=32 FMin=37 UMin=38
    SMin=39 FMax=40 UMax=41 SMax=42 Fma=50 UnpackHalf2x16=62
""")

CAPABILITIES = _numbered("""
    Shader=1 Float16=9 Float64=10 Int64=11 Int16=22 Int8=39 GroupNonUniform=61
    GroupNonUniformBallot=64 GroupNonUniformShuffle=65 StorageBuffer16BitAccess=4433
    StorageBuffer8BitAccess=4448 DenormPreserve=4464 SignedZeroInfNanPreserve=4466
    RoundingModeRTE=4467 BFloat16TypeKHR=5116 BFloat16CooperativeMatrixKHR=5118
    VulkanMemoryModel=5345 PhysicalStorageBufferAddresses=5347 DotProductInput4x8BitPacked=6018
    DotProduct=6019 CooperativeMatrixKHR=6022 AtomicFloat32AddEXT=6033
""")

#: What the capabilities that SPIR-V 1.5 lacks come with.
EXTENSIONS = {
    "BFloat16TypeKHR": "SPV_KHR_bfloat16",
    "DotProduct": "SPV_KHR_integer_dot_product",
    "CooperativeMatrixKHR": "SPV_KHR_cooperative_matrix",
    "AtomicFloat32AddEXT": "SPV_EXT_shader_atomic_float_add",
}

EXECUTION_MODES = _numbered(
    "LocalSize=17 DenormPreserve=4459 SignedZeroInfNanPreserve=4461 RoundingModeRTE=4462"
)

DECORATIONS = _numbered("""
    Block=2 ArrayStride=6 BuiltIn=11 Restrict=19 Coherent=23 NonWritable=24 Binding=33
    DescriptorSet=34 Offset=35 NoContraction=42
""")

BUILT_INS = _numbered(
    "NumWorkgroups=24 WorkgroupId=26 LocalInvocationIndex=29 SubgroupLocalInvocationId=41"
)


class Space(IntEnum):
    """A storage class."""

    INPUT = 1
    UNIFORM = 2
    WORKGROUP = 4
    FUNCTION = 7
    PHYSICAL = 5349


class Scope(IntEnum):
    """The threads that an operation concerns."""

    DEVICE = 1
    WORKGROUP = 2
    SUBGROUP = 3
    QUEUE_FAMILY = 5
