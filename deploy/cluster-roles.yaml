# aws cloudformation deploy --template-file deploy/cluster-roles.yaml --stack-name mobility-roles \
#   --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=your-bucket
# By default, Ray gives the head full access to EC2 and S3, and gives workers no role.
AWSTemplateFormatVersion: "2010-09-09"
Description: The instance profiles that Mobility's cluster.yaml names
Parameters:
  Bucket:
    Type: String
    Description: The bucket that holds inputs, outputs and models
Resources:
  Storage:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}/*"}
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: Storage}]
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: Storage}]
      Policies:
        - PolicyName: autoscaling
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:DescribeInstances, ec2:DescribeInstanceTypes, ec2:RunInstances]
                Resource: "*"
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: {StringEquals: {ec2:CreateAction: RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
                # The `cluster_name` of cluster.yaml.
                Condition: {StringEquals: {aws:ResourceTag/ray-cluster-name: mobility}}
              - Effect: Allow
                Action: iam:PassRole
                Resource: {Fn::GetAtt: [WorkerRole, Arn]}
              # An account's first spot request creates this role.
              - Effect: Allow
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: {StringEquals: {iam:AWSServiceName: spot.amazonaws.com}}
              # To look up the image.
              - Effect: Allow
                Action: ssm:GetParameters
                Resource: {Fn::Sub: "arn:${AWS::Partition}:ssm:*::parameter/aws/service/deeplearning/*"}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: mobility-worker, Roles: [{Ref: WorkerRole}]}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: mobility-head, Roles: [{Ref: HeadRole}]}
