class OperatorInfo;
class MatMulExtInfo : public OperatorInfo {
};
